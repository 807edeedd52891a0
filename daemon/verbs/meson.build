verbs_lib = static_library(
  'verbs',
  files(
    'ah.c',
    'call.c',
    'context.c',
    'cq.c',
    'destroy.c',
    'mr.c',
    'mw.c',
    'domain.c',
    'qp.c',
    'qp_state.c',
    'share.c',
    'srq.c',
    'work.c',
  ),
  dependencies: datapath,
)
verbs = declare_dependency(link_with: verbs_lib, dependencies: datapath)

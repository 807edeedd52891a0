verbs_lib = static_library(
  'verbs',
  files(
    'ah.c',
    'call.c',
    'channel.c',
    'context.c',
    'cq.c',
    'destroy.c',
    'fabric.c',
    'mr.c',
    'multicast.c',
    'mw.c',
    'pd.c',
    'qp.c',
    'qp_state.c',
    'query.c',
    'srq.c',
    'work.c',
    'xrcd.c',
  ),
  dependencies: datapath,
)
verbs = declare_dependency(link_with: verbs_lib, dependencies: datapath)

cm_lib = static_library(
  'cm',
  files('bind.c', 'channel.c', 'id.c', 'policy.c', 'requests.c'),
  dependencies: verbs,
)
cm = declare_dependency(link_with: cm_lib, dependencies: verbs)

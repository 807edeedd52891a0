server_lib = static_library(
  'server',
  files(
    'connection.c',
    'dispatch.c',
    'inspect_accounts.c',
    'inspect_clients.c',
    'listener.c',
    'peer.c',
    'reload_calls.c',
    'socket_file.c',
    'wire.c',
  ),
  dependencies: cm,
)
server = declare_dependency(link_with: server_lib, dependencies: cm)

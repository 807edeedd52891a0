foreach name : ['echo_client', 'echo_server', 'two_processes']
  executable(name, name + '.c', dependencies: libverbsd)
endforeach

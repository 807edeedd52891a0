foreach name : ['any-memory', 'ordinary-memory', 'pinned-files']
  executable(
    name,
    files('../loopback.c', name + '.c'),
    include_directories: top_include,
    dependencies: [ibverbs, cmocka, threads],
  )
endforeach

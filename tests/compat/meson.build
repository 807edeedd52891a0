# Linked to the system's libibverbs, as any program is; `verbsctl run` puts the drop-in in its place.
foreach name : ['careless', 'conventions']
  executable(
    name,
    files(name + '.c', 'loopback.c'),
    include_directories: top_include,
    dependencies: [ibverbs, cmocka, threads],
  )
endforeach
subdir('memory')
subdir('middleware')
subdir('rdmacm')
subdir('view')

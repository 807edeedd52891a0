# Linked to the drop-in, since the system's libibverbs may be older than what they call.
foreach name : ['domains', 'newer']
  executable(
    name,
    files(name + '.c', '../loopback.c'),
    include_directories: top_include,
    link_with: dropin_ibverbs,
    dependencies: [ibverbs_headers, cmocka],
  )
endforeach

# Each program is also built without sanitizers, which bring their own allocator and stack frames.
unsanitized = ['-fno-sanitize=all']
remap_plain = static_library(
  'remap-plain',
  remap_sources,
  'support.c',
  c_args: unsanitized,
  dependencies: cmocka,
  include_directories: top_include,
)
remap_support = static_library(
  'remap-support',
  'support.c',
  dependencies: cmocka,
  include_directories: top_include,
)

foreach topic : ['discard', 'files', 'fork', 'kinds', 'lifetime', 'stops', 'threads']
  executable(
    'test-remap-' + topic,
    'test-@0@.c'.format(topic),
    link_with: remap_support,
    dependencies: [remap, cmocka, threads],
  )
  executable(
    'test-remap-@0@-plain'.format(topic),
    'test-@0@.c'.format(topic),
    c_args: unsanitized,
    link_args: unsanitized,
    link_with: remap_plain,
    dependencies: [remap.partial_dependency(includes: true, link_args: true), cmocka, threads],
  )
endforeach

# Each program is also built without sanitizers, which bring their own allocator and stack frames.
unsanitized = ['-fno-sanitize=all']
adopt_plain = static_library(
  'adopt-plain',
  adopt_sources,
  'support.c',
  c_args: unsanitized,
  dependencies: cmocka,
  include_directories: top_include,
)
adopt_support = static_library(
  'adopt-support',
  'support.c',
  dependencies: cmocka,
  include_directories: top_include,
)

foreach topic : ['discard', 'files', 'fork', 'kinds', 'lifetime', 'stops', 'threads']
  executable(
    'test-adopt-' + topic,
    'test-@0@.c'.format(topic),
    link_with: adopt_support,
    dependencies: [adopt, cmocka, threads],
  )
  executable(
    'test-adopt-@0@-plain'.format(topic),
    'test-@0@.c'.format(topic),
    c_args: unsanitized,
    link_args: unsanitized,
    link_with: adopt_plain,
    dependencies: [adopt.partial_dependency(includes: true, link_args: true), cmocka, threads],
  )
endforeach

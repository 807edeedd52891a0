conformance_fixture = static_library(
  'conformance-fixture',
  files('fixture/differences.c', 'fixture/holdings.c', 'fixture/peer.c', 'fixture/work.c'),
  include_directories: top_include,
  dependencies: [cmocka, libverbsd],
)

foreach name, sources : {
  'conformance': files(
    'cascades.c',
    'channels.c',
    'completions.c',
    'explanations.c',
    'failures.c',
    'main.c',
    'objects.c',
    'posting.c',
    'requests.c',
    'shared_receives.c',
    'states.c',
    'unreliable.c',
    'windows.c',
    'xrc.c',
  ),
  'holder': files('holder.c'),
}
  executable(
    name,
    sources,
    include_directories: top_include,
    link_with: conformance_fixture,
    dependencies: [cmocka, libverbsd],
  )
endforeach

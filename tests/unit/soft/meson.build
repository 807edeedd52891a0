soft_rig = static_library('soft-rig', 'rig.c', dependencies: [soft_device, cmocka])

foreach topic : ['devices', 'fences', 'link', 'objects', 'protection', 'retries', 'slices']
  executable(
    'test-soft-' + topic,
    'test-@0@.c'.format(topic),
    link_with: soft_rig,
    dependencies: [soft_device, cmocka],
  )
endforeach

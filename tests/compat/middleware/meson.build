# The quick suite does without it.
mpi = dependency('ompi-c', include_type: 'system', required: false)
if mpi.found()
  executable('mpi-job', 'mpi-job.c', dependencies: mpi)
endif

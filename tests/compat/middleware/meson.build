executable('mpi-job', 'mpi-job.c', dependencies: dependency('ompi-c', include_type: 'system'))

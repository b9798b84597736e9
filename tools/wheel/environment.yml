# What `./dev wheel` builds with. The sysroot is that of manylinux_2_28.
name: shardkeep-wheel
channels:
  - conda-forge
dependencies:
  - gxx=15
  - sysroot_linux-64=2.28
  # Only protoc and the licences are used. See static_libraries.cmake.
  - libprotobuf=7.35.1
  - libabseil=20260526
  # Linked in, or copied into the wheel
  - aws-c-s3
  - cli11=2
  - expat
  - libdeflate
  - nlohmann_json=3
  - pybind11=3
  - xxhash=0.8
  - zlib
  - zstd-static
  # Only the headers are used, since these are opened at run time.
  - cuda-version=13
  - cuda-cudart-dev
  - cuda-nvcc-impl
  - nccl
  - openmpi=5
  # Tools
  - auditwheel
  - ccache
  - cmake>=3.25
  - ninja
  - patchelf
  - pip
  - python=3.13
  - wheel

# The development environment. `./dev` creates it in the user's cache folder.
name: shardkeep
channels:
  - conda-forge
dependencies:
  # LibTorch links this Protocol Buffers and this Abseil, so the three move together.
  - pytorch 2.14.1.* cpu*
  - libprotobuf=7.35.1
  - libabseil=20260526
  - openmpi=5.0.11
  - xxhash=0.8
  - zlib
  - libdeflate
  - zstd
  - nlohmann_json=3
  - cli11=2
  - aws-c-s3
  - expat
  # Build
  - cxx-compiler
  - gxx=15
  - cmake>=3.25
  - ninja
  - ccache
  # The Python package
  - python=3.13
  - pybind11=3
  - numpy
  # Tests and benchmarks
  - catch2=3.16
  - pytest
  - pip
  - mpi4py
  - transformers=5
  - zstandard
  - safetensors
  - huggingface_hub
  - python-xxhash
  - minio-server
  - s3fs
  - matplotlib-base
  # Lint
  - clang-tools=22
  - clang-22  # for its built-in headers, which clang-tidy needs
  - clang-format=22
  - ruff
  - mypy
  - types-pyyaml

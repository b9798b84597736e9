// Makes the file system as slow as a network store, for the benchmarks of incremental saves and of
// the local tier. The linker wraps the worker's calls of pread and pwrite (see CMakeLists.txt).
#pragma once

namespace shardkeep::bench {

// From now on, this process reads and writes at most so many bytes in a second, cached or not.
// Files on tmpfs are exempt. 0 lifts the limit.
void LimitBandwidth(double bytes_per_second);

}  // namespace shardkeep::bench

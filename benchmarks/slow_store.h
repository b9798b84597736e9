// Makes the file system as slow as a network store, for the benchmark of incremental saves. The
// linker wraps the worker's calls of pread and pwrite (see CMakeLists.txt).
#pragma once

namespace shardkeep::bench {

// From now on, this process reads and writes at most so many bytes in a second, cached or not. 0
// lifts the limit.
void LimitBandwidth(double bytes_per_second);

}  // namespace shardkeep::bench

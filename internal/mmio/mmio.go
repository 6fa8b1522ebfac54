// Package mmio accesses memory that a device shares, with exactly one
// instruction per access and the barrier that the processor needs beside it.
// sync/atomic will not do: on amd64 its store also reads, and on arm64 it orders
// accesses among processors only. Nothing here swaps bytes.
//
// The barriers are those of rdma-core's util/udma_barrier.h for uncached mappings.
package mmio

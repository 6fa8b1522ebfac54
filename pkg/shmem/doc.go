// Package shmem is the OpenSHMEM 1.5 model for Go. A job is a number of processing
// elements (PEs) that run the same program. Each has a symmetric heap, in which all
// allocate the same objects, so a pointer into one's own heap also names that object on
// every other PE. The cards put, get and change such objects while their owners compute.
//
// Start with [Run] or [Init], allocate with [New] and [Make], and pass the PE's
// [Context] to [Put], [Get], [AtomicInc] and their kin. A [Team] has the collectives.
//
// # Order
//
// A put or an atomic that fetches nothing has been sent when it returns, but may not
// have arrived. [Context.Fence] orders those to each PE, [Context.Quiet] waits for all,
// and [Team.Barrier] does that and waits for the other PEs too. A function whose name
// ends in NBI (non-blocking) keeps its local memory until the next Quiet.
//
// Atomics are atomic among themselves at one width, and not against a processor. While
// other PEs may change a word, its owner too must use this package's atomics, waits and tests.
//
// # Goroutines
//
// A Context has one owner at a time, and takes no lock. Allocation and the teams use
// the PE's default one. Give every other goroutine its own from [PE.NewContext].
//
// # Failure
//
// Bad arguments are refused before anything is sent, and the job goes on. When a PE
// dies or leaves, the job is over: on all others, calls return a [*PEError] that names it.
package shmem

package shmem

import (
	"errors"
	"fmt"
)

// Errors that refuse a call before anything is sent. Test for them with [errors.Is].
var (
	ErrClosed       = errors.New("the job, team or context is closed")
	ErrNoSuchPE     = errors.New("no such PE")
	ErrNotSymmetric = errors.New("the address is outside this PE's symmetric heap: allocate it with New or Make")
	ErrMisaligned   = errors.New("the word is not aligned to its size")
	ErrHeapFull     = errors.New("the symmetric heap is exhausted")
	ErrNotAllocated = errors.New("the address is not the start of an allocation")
	ErrLength       = errors.New("a length or stride does not fit")
	ErrType         = errors.New("only numbers, booleans, and non-empty arrays and structs of them can be shared")
	ErrLockState    = errors.New("the PE already holds the lock it wants, or does not hold the one it releases")
	ErrArgument     = errors.New("an argument has a value that the call does not know")
)

// Errors that end a job.
var (
	// ErrMismatch means that PEs disagree on a collective call, its size, or how the job is set up.
	ErrMismatch = errors.New("the PEs do not agree")
	// ErrLeft is the cause in a [PEError] for a PE that failed to start or was closed without Finalize.
	ErrLeft = errors.New("it left the job early")
	// ErrLost is the cause in a [PEError] for a PE that stopped answering.
	ErrLost = errors.New("it does not answer")
)

// PEError ends a job in which a PE has died or left.
type PEError struct {
	PE    int
	Cause error // is or wraps ErrLeft or ErrLost
}

func (e *PEError) Error() string { return fmt.Sprintf("PE %d has failed: %v", e.PE, e.Cause) }

// Unwrap returns Cause.
func (e *PEError) Unwrap() error { return e.Cause }

func checkRank(rank, size int) error {
	if rank < 0 || rank >= size {
		return fmt.Errorf("%w: %d is not from 0 to %d", ErrNoSuchPE, rank, size-1)
	}
	return nil
}

func checkRoom(have, need int) error {
	if have < need {
		return fmt.Errorf("%w: the destination has %d elements, and needs %d", ErrLength, have, need)
	}
	return nil
}

// Package stress holds only tests: those that put the whole driver through faults,
// random histories and races, on the emulated card. See docs/faults.md for the long runs.
package stress

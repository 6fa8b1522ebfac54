// Package test holds the cases in which software that we did not write judges the
// driver and the emulator. Start them with test/run; package rig says how to add one.
package test

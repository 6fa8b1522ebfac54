//go:build linux

// Command vfioprobe runs in a guest, and holds the kernel's vfio.Device to those
// promises of the interface that a well-behaved driver never tests.
package main

import (
	"errors"
	"log"
	"math"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}

func expect(ok bool, promise string) {
	if !ok {
		log.Fatal("broken: ", promise)
	}
}

func main() {
	name := must(vfio.ParseName(os.Args[1]))
	descriptors := 0
	for range 2 { // the first round also starts the runtime's poller
		descriptors = len(must(os.ReadDir("/proc/self/fd")))
		d := must(vfio.Open(name))
		_, err := vfio.Open(name)
		busy, ok := errors.AsType[*vfio.BusyError](err)
		expect(ok && len(busy.Holders) == 1 && busy.Holders[0].PID == os.Getpid(), "a second Open names the holder")
		registers(d)
		mappings(d)
		closing(d)
	}
	expect(descriptors == len(must(os.ReadDir("/proc/self/fd"))), "no descriptor leaks")
}

const revisionRegister = 4

func registers(d vfio.Device) {
	config := make([]byte, 6)
	expect(d.ReadConfig(0, config) == nil && string(config[:2]) == "\xb3\x15", "configuration space starts with the vendor")
	expect(config[4]&4 == 0, "bus mastering starts off")
	expect(d.ReadConfig(4095, config) != nil && d.ReadConfig(-1, config) != nil, "configuration space has bounds")
	expect(d.WriteConfig(4, []byte{4}) == nil && d.Reset() == nil, "the function resets")
	expect(d.ReadConfig(0, config) == nil && config[4]&6 == 6, "the command register outlasts a reset, with memory decoding on")
	expect(d.ReadRegister(revisionRegister)>>16 == 5, "registers are big-endian")
	for _, offset := range []int{-4, 2, d.Info().BARSize} {
		d.WriteRegister(offset, 0)
		expect(d.ReadRegister(offset) == math.MaxUint32, "what is no register reads as ones")
	}
}

func mappings(d vfio.Device) {
	info := d.Info()
	expect(len(info.Ranges) == 2 && info.Ranges[0].Last == 0xfedfffff && info.Ranges[1].First == 0xfef00000, "the interrupt window is left out")
	size := info.PageSize
	memory, top := must(pages.Map(size, info.NUMANode)), info.Ranges[1].Last-vfio.IOVA(size-1)
	expect(errors.Is(d.MapDMA(0xfee00000, memory, vfio.ReadWrite), syscall.EINVAL), "the interrupt window cannot be mapped")
	expect(d.MapDMA(top, memory, vfio.ReadOnly) == nil, "the last page of the ranges can be mapped")
	expect(errors.Is(d.MapDMA(top, memory, vfio.ReadWrite), syscall.EEXIST), "mappings cannot overlap")
	expect(d.UnmapDMA(top, size) == nil && d.UnmapDMA(top, size) != nil, "a mapping is undone once")
	var err error
	for iova := size; err == nil; iova += size {
		err = d.MapDMA(vfio.IOVA(iova), memory, vfio.ReadWrite)
	}
	expect(errors.Is(err, vfio.ErrTooManyMappings), "the limit on mappings has its own error")
}

func closing(d vfio.Device) {
	interrupts := must(d.Interrupts(2))
	_, err := d.Interrupts(2)
	expect(err != nil, "interrupts are enabled once")
	expect(interrupts[0].SetReadDeadline(time.Now()) == nil, "Go's poller takes the eventfds")
	window := must(d.MapBAR(0, os.Getpagesize()))
	for range 20 { // each would keep the function open until the collector found it
		must(d.MapBAR(0, os.Getpagesize()))
	}
	var users sync.WaitGroup
	users.Go(func() {
		_, err := interrupts[1].Read(make([]byte, 8))
		expect(errors.Is(err, os.ErrClosed), "Close wakes a sleeper")
	})
	users.Go(func() {
		for d.ReadRegister(revisionRegister) != math.MaxUint32 {
			runtime.Gosched()
		}
	})
	time.Sleep(20 * time.Millisecond)
	expect(errors.Join(d.Close(), d.Close()) == nil, "Close works twice")
	users.Wait()
	window.Bytes()[revisionRegister+1]++
	expect(window.Bytes()[revisionRegister+1] == 1, "a window turns into plain memory")
	runtime.KeepAlive(window)
	expect(errors.Is(d.Reset(), vfio.ErrClosed), "a closed device says so")
}

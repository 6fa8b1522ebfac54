package vfio

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/pages"
)

// The low byte of the PCI command register.
const (
	commandOffset    = 4
	commandMemory    = 1 << 1
	commandBusMaster = 1 << 2
)

// kernelDevice is a function held through vfio-pci.
type kernelDevice struct {
	info        Info
	bar, config regionInfo

	// Every use holds inUse for reading, so Close never takes a descriptor or mapping from under one.
	inUse                    sync.RWMutex
	closed                   bool
	container, group, device int
	registers                []byte

	mu       sync.Mutex
	windows  []*mapping
	eventfds []*os.File
}

func (d *kernelDevice) Info() Info {
	info := d.info
	info.Ranges = slices.Clone(info.Ranges)
	return info
}

// use runs f unless the device is closed.
func (d *kernelDevice) use(what string, f func() error) error {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	err := ErrClosed
	if !d.closed {
		err = f()
	}
	if err != nil {
		return fmt.Errorf("%s: %s: %w", d.info.Name, what, err)
	}
	return nil
}

func within(offset, size int, length uint64) error {
	if offset < 0 || size < 0 || uint64(offset)+uint64(size) > length {
		return fmt.Errorf("%d bytes at %#x do not fit in %d: %w", size, offset, length, unix.EINVAL)
	}
	return nil
}

func (d *kernelDevice) accessConfig(transfer func(int, []byte, int64) (int, error), offset int, p []byte) error {
	if err := within(offset, len(p), d.config.length); err != nil {
		return err
	}
	n, err := transfer(d.device, p, int64(d.config.offset)+int64(offset))
	if err == nil && n < len(p) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (d *kernelDevice) ReadConfig(offset int, p []byte) error {
	return d.use("reading configuration space", func() error { return d.accessConfig(unix.Pread, offset, p) })
}

func (d *kernelDevice) WriteConfig(offset int, p []byte) error {
	if i := commandOffset - offset; 0 <= i && i < len(p) {
		p = slices.Clone(p)
		p[i] |= commandMemory
	}
	return d.use("writing configuration space", func() error { return d.accessConfig(unix.Pwrite, offset, p) })
}

// stopDMA turns bus mastering off, and memory decoding on.
func (d *kernelDevice) stopDMA() error {
	command := make([]byte, 2)
	if err := d.accessConfig(unix.Pread, commandOffset, command); err != nil {
		return err
	}
	command[0] = command[0]&^commandBusMaster | commandMemory
	return d.accessConfig(unix.Pwrite, commandOffset, command)
}

// register returns nil for an offset that is no register, and once the device is closed.
func (d *kernelDevice) register(offset int) *uint32 {
	if offset < 0 || offset%4 != 0 || offset >= len(d.registers) {
		return nil
	}
	return word(d.registers, offset)
}

func (d *kernelDevice) ReadRegister(offset int) uint32 {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	if r := d.register(offset); r != nil {
		return be.Swap32(mmio.Load32(r))
	}
	return math.MaxUint32
}

func (d *kernelDevice) WriteRegister(offset int, value uint32) {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	if r := d.register(offset); r != nil {
		mmio.Store32(r, be.Swap32(value))
	}
}

func (d *kernelDevice) MapBAR(offset, size int) (window *Window, err error) {
	err = d.use("mapping BAR0", func() error {
		if err := within(offset, size, d.bar.length); err != nil {
			return err
		}
		memory, err := pages.MapFile(d.device, int64(d.bar.offset)+int64(offset), size)
		if err != nil {
			return err
		}
		window = NewWindow(memory)
		d.mu.Lock()
		defer d.mu.Unlock()
		if len(d.windows) == cap(d.windows) {
			d.windows = slices.DeleteFunc(d.windows, (*mapping).isUnmapped)
		}
		d.windows = append(d.windows, window.mapping)
		return nil
	})
	return window, err
}

// wholePages returns how far into its page a mapping starts, and the length of the pages that hold it.
func (d *kernelDevice) wholePages(iova IOVA, size int) (skip, length uint64) {
	skip = uint64(iova) % uint64(d.info.PageSize)
	return skip, pages.RoundUp(skip+uint64(size), uint64(d.info.PageSize))
}

func (d *kernelDevice) MapDMA(iova IOVA, memory []byte, access Access) error {
	defer runtime.KeepAlive(memory)
	return d.use("mapping memory", func() error {
		skip, length := d.wholePages(iova, len(memory))
		request := dmaMap{flags: dmaRead, address: uint64(pages.Address(memory)) - skip, iova: uint64(iova) - skip, length: length}
		if access == ReadWrite {
			request.flags |= dmaWrite
		} else {
			// Before Linux 6.2, a read-only pin of an untouched page pins the shared page of
			// zeros, and the card misses later stores. Read-only memory refuses this and has none.
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(request.address), uintptr(length), unix.MADV_POPULATE_WRITE)
		}
		switch err := ioctlStruct(d.container, mapDMA, &request); {
		case errors.Is(err, unix.ENOMEM):
			return explainNoMemory(request.length)
		case errors.Is(err, unix.ENOSPC):
			return ErrTooManyMappings
		case errors.Is(err, unix.EFAULT):
			return fmt.Errorf("this memory cannot be pinned, or not for writing: %w", err)
		case err != nil:
			return fmt.Errorf("%d bytes at IOVA %#x: %w", len(memory), iova, err)
		}
		return nil
	})
}

// explainNoMemory tells the locked-memory limit from a real shortage, which has the same errno.
func explainNoMemory(wanted uint64) error {
	kib, _ := strconv.ParseUint(thisMachine.field("/proc/self/status", "VmLck:")[0], 10, 64)
	locked := kib << 10
	var limit unix.Rlimit
	// A process that is past its limit already is exempt from it.
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && locked <= limit.Cur && wanted > limit.Cur-locked {
		return &MemlockError{wanted, locked, limit.Cur}
	}
	return unix.ENOMEM
}

func (d *kernelDevice) UnmapDMA(iova IOVA, size int) error {
	return d.use("unmapping memory", func() error {
		skip, length := d.wholePages(iova, size)
		request := dmaUnmap{iova: uint64(iova) - skip, length: length}
		err := ioctlStruct(d.container, unmapDMA, &request)
		if err == nil && request.length != length { // now the bytes that were mapped
			err = unix.ENOENT
		}
		if err != nil {
			return fmt.Errorf("%d bytes at IOVA %#x: %w", size, iova, err)
		}
		return nil
	})
}

func (d *kernelDevice) Interrupts(n int) (files []*os.File, err error) {
	err = d.use("enabling MSI-X", func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		switch {
		case d.eventfds != nil:
			return unix.EBUSY
		case n < 1 || n > d.info.Vectors:
			return fmt.Errorf("%d vectors of %d: %w", n, d.info.Vectors, unix.EINVAL)
		}
		if err := d.enableVectors(n); err != nil {
			return errors.Join(err, d.closeEventfds())
		}
		files = slices.Clone(d.eventfds)
		return nil
	})
	return files, err
}

func (d *kernelDevice) enableVectors(n int) error {
	request := []uint32{uint32(4 * (5 + n)), irqSetEventfds, irqMSIX, 0, uint32(n)} // vfio_irq_set
	for vector := range n {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return os.NewSyscallError("eventfd", err)
		}
		request = append(request, uint32(fd))
		d.eventfds = append(d.eventfds, os.NewFile(uintptr(fd), fmt.Sprint("MSI-X vector ", vector)))
	}
	// A positive result is a failure too: the number of vectors that could be had.
	available, err := ioctl(d.device, setIRQs, &request[0])
	if available > 0 {
		return fmt.Errorf("the system has only %d of %d vectors to spare: %w", available, n, unix.ENOSPC)
	}
	return err
}

func (d *kernelDevice) closeEventfds() (err error) {
	for _, file := range d.eventfds {
		if e := file.Close(); !errors.Is(e, os.ErrClosed) {
			err = errors.Join(err, e)
		}
	}
	d.eventfds = nil
	return err
}

func (d *kernelDevice) Reset() error {
	return d.use("resetting", func() error {
		_, err := ioctlValue(d.device, resetDevice, 0)
		return err
	})
}

func (d *kernelDevice) Close() error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	if d.registers != nil {
		_ = d.stopDMA() // a function that is gone refuses, and does no DMA either
	}
	// Each mapping of the BAR would keep the function open.
	errs := []error{pages.Unmap(d.registers), d.closeEventfds()}
	for _, window := range d.windows {
		errs = append(errs, window.detach())
	}
	d.registers, d.windows = nil, nil
	// The kernel resets the function on the first of these, and unpins all memory on the last.
	for _, fd := range []int{d.device, d.group, d.container} {
		if fd >= 0 {
			errs = append(errs, unix.Close(fd))
		}
	}
	return errors.Join(errs...)
}

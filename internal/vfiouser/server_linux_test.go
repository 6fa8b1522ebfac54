package vfiouser

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const testBARSize, testVectors, ramSize = 8192, 4, 256

// recorder is plain memory behind both regions, and holds the server to its promises.
type recorder struct {
	t        interface{ Errorf(string, ...any) }
	mu       sync.Mutex
	bar      [testBARSize]byte
	config   [ConfigSize]byte
	mappings map[uint64][]byte
	vectors  [testVectors]*os.File
}

func (r *recorder) locked(f func())                   { r.mu.Lock(); defer r.mu.Unlock(); f() }
func (*recorder) Shape() (int, int)                   { return testBARSize, testVectors }
func (r *recorder) ReadBAR(at int, p []byte)          { copy(p, r.bar[at:at+len(p)]) }
func (r *recorder) WriteBAR(at int, p []byte)         { copy(r.bar[at:at+len(p)], p) }
func (r *recorder) Reset()                            { clear(r.bar[:]) }
func (r *recorder) SetInterrupt(v int, f *os.File)    { r.locked(func() { r.vectors[v] = f }) }
func (r *recorder) ReadConfig(at int, p []byte) error { copy(p, r.config[at:at+len(p)]); return nil }
func (r *recorder) WriteConfig(at int, p []byte) error {
	copy(r.config[at:at+len(p)], p)
	return nil
}

func (r *recorder) MapDMA(iova uint64, memory []byte, _ bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for other, m := range r.mappings {
		if len(memory) == 0 || other <= iova+uint64(len(memory))-1 && iova <= other+uint64(len(m))-1 {
			r.t.Errorf("%d bytes at %#x overlap %#x", len(memory), iova, other)
		}
	}
	r.mappings[iova] = memory
}

func (r *recorder) UnmapDMA(iova uint64, size int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.mappings[iova]) != size {
		r.t.Errorf("%d bytes at %#x were never mapped", size, iova)
	}
	delete(r.mappings, iova)
}

func check[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// newRAM returns a file in which each byte is its own offset.
func newRAM(tb testing.TB) int {
	tb.Helper()
	fd := check(unix.MemfdCreate("ram", unix.MFD_CLOEXEC))
	tb.Cleanup(func() { unix.Close(fd) })
	for i := range ramSize {
		check(unix.Write(fd, []byte{byte(i)}))
	}
	return fd
}

// connect starts a server. The function it returns hangs up and gives Serve's result.
func connect(t *testing.T) (*net.UnixConn, *recorder, func() error) {
	t.Helper()
	var ends []*net.UnixConn
	for _, fd := range check(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		f := os.NewFile(uintptr(fd), "socket")
		ends = append(ends, check(net.FileConn(f)).(*net.UnixConn))
		f.Close()
	}
	r := &recorder{t: t, mappings: map[uint64][]byte{}}
	done := make(chan error)
	go func() { done <- Serve(t.Context(), ends[1], r) }()
	return ends[0], r, func() error {
		defer ends[0].Close()
		_ = ends[0].CloseWrite()
		_, _ = io.Copy(io.Discard, ends[0])
		err := <-done
		if len(r.mappings) != 0 || r.vectors != [testVectors]*os.File{} {
			t.Errorf("left behind: %d mappings, vectors %v", len(r.mappings), r.vectors)
		}
		return err
	}
}

func request(command uint16, flags uint32, fields ...any) []byte {
	var body []byte
	for _, field := range fields {
		switch v := field.(type) {
		case int:
			body = order.AppendUint32(body, uint32(v))
		case uint64:
			body = order.AppendUint64(body, v)
		case string:
			body = append(body, v...)
		}
	}
	return slices.Concat(order.AppendUint16(order.AppendUint16(nil, 7), command), words(uint32(headerSize+len(body)), flags, 0), body)
}

func call(conn *net.UnixConn, request []byte, fds ...int) ([]byte, unix.Errno) {
	if _, _, err := conn.WriteMsgUnix(request, unix.UnixRights(fds...), nil); err != nil {
		panic(err)
	}
	header := make([]byte, headerSize)
	check(io.ReadFull(conn, header))
	body := make([]byte, order.Uint32(header[4:])-headerSize)
	check(io.ReadFull(conn, body))
	return body, unix.Errno(order.Uint32(header[12:]))
}

func TestConversation(t *testing.T) {
	ram, eventfd := newRAM(t), check(unix.Eventfd(0, unix.EFD_CLOEXEC))
	defer unix.Close(eventfd)
	conn, r, hangUp := connect(t)
	check(conn.Write(request(commandWrite, flagNoReply, uint64(8), regionBAR0, 3, "abc")))
	for i, step := range []struct {
		request []byte
		fds     []int
		ending  string
		errno   unix.Errno
	}{
		{request(commandVersion, 0, 0, "{}\x00"), nil, "}}\x00", 0},
		{request(commandRead, 0, uint64(9), regionBAR0, 2), nil, "bc", 0},
		{request(commandReset, 0), nil, "", 0},
		{request(commandRead, 0, uint64(9), regionBAR0, 2), nil, "\x00\x00", 0},
		{request(commandWrite, 0, uint64(ConfigSize-1), regionConfig, 1, "z"), nil, "", 0},
		{request(commandRead, 0, uint64(ConfigSize-1), regionConfig, 1), nil, "z", 0},
		{request(commandRead, 0, uint64(ConfigSize-1), regionConfig, 2), nil, "", unix.EINVAL},
		{request(commandRead, 0, uint64(math.MaxUint64), regionBAR0, 2), nil, "", unix.EINVAL},
		{request(commandWrite, 0, uint64(0), regionBAR0, 4, "ab"), nil, "", unix.EINVAL},
		{request(commandIRQInfo, 0, 16, 0, irqMSIX, 0), nil, string(words(testVectors)), 0},
		{request(commandSetIRQs, 0, 20, 0x24, irqMSIX, 3, 1), []int{eventfd}, "", 0},
		{request(commandSetIRQs, 0, 20, 0x24, irqMSIX, 4, 1), []int{eventfd}, "", unix.EINVAL},
		{request(commandMap, 0, 32, 3, uint64(16), uint64(0x1000), uint64(2)), []int{ram}, "", 0},
		{request(commandMap, 0, 32, 3, uint64(16), uint64(0x1000), uint64(ramSize)), []int{ram}, "", unix.EINVAL},
		{request(commandUnmap, 0, 24, 0, uint64(1<<63), uint64(1<<63)), nil, "", 0},
		{request(commandMap, 0, 32), nil, "", unix.EINVAL},
		{request(99, 0), nil, "", unix.ENOTSUP},
	} {
		if body, errno := call(conn, step.request, step.fds...); errno != step.errno || !bytes.HasSuffix(body, []byte(step.ending)) {
			t.Errorf("step %d: got %q, errno %d", i, body, errno)
		}
	}
	r.locked(func() {
		if got := r.mappings[0x1000]; !bytes.Equal(got, []byte{16, 17}) {
			t.Errorf("mapped bytes are %v", got)
		}
		check(r.vectors[3].Write(order.AppendUint64(nil, 1)))
	})
	check(unix.Read(eventfd, make([]byte, 8)))
	if err := hangUp(); err != nil {
		t.Error(err)
	}
}

func TestOtherProtocolsAreRefused(t *testing.T) {
	for _, stream := range []string{"GET / HTTP/1.1\r\n\r\n", "hi", string(request(commandVersion, 0, 0)[:18])} {
		conn, _, hangUp := connect(t)
		check(conn.Write([]byte(stream)))
		if err := hangUp(); !errors.Is(err, ErrProtocol) {
			t.Errorf("%q: %v", stream, err)
		}
	}
}

func TestAnyRangesMatchAByteMap(t *testing.T) {
	ram := newRAM(t)
	rapid.Check(t, func(t *rapid.T) {
		r := &recorder{t: t, mappings: map[uint64][]byte{}}
		s := newSession(r)
		defer s.close()
		want := map[uint64]byte{}
		t.Repeat(map[string]func(*rapid.T){"change": func(t *rapid.T) {
			size := rapid.Uint64Range(1, 64).Draw(t, "size")
			iova := math.MaxUint64 - (size - 1) - rapid.Uint64Range(0, 64).Draw(t, "gap")
			offset, mapping := rapid.Uint64Range(0, ramSize-size).Draw(t, "offset"), rapid.Bool().Draw(t, "map")
			if !mapping {
				s.memory.unmap(iova, iova+size-1)
			} else if errno := s.memory.mapFile(ram, offset, iova, size, true); errno != 0 {
				t.Fatal(errno)
			}
			for i := range size {
				if want[iova+i] = byte(offset + i); !mapping {
					delete(want, iova+i)
				}
			}
			total := 0
			for start, memory := range r.mappings {
				total += len(memory)
				for i, b := range memory {
					if expected, ok := want[start+uint64(i)]; !ok || b != expected {
						t.Fatalf("%#x holds %d", start+uint64(i), b)
					}
				}
			}
			if total != len(want) || total == 0 && len(s.memory.files) > 0 {
				t.Fatalf("%d bytes in %d files, want %d bytes", total, len(s.memory.files), len(want))
			}
		}})
	})
}

// Each piece of the input between two "|" is sent on its own, every other one with a descriptor.
func FuzzServe(f *testing.F) {
	ram := newRAM(f)
	f.Add(bytes.Join([][]byte{
		request(commandMap, 0, 32, 3, uint64(0), uint64(0), uint64(ramSize)),
		request(commandUnmap, 0, 24, 0, uint64(8), uint64(8)),
		request(commandSetIRQs, 0, 20, 0x24, irqMSIX, 0, 1),
		request(commandWrite, 0, uint64(0), regionBAR0, 2, "ab"),
		request(commandRead, 0, uint64(0), regionConfig, 2),
		request(commandRegionInfo, 0, 32, 0, 0),
	}, []byte("|")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		before := len(check(os.ReadDir("/proc/self/fd")))
		conn, _, hangUp := connect(t)
		var replies sync.WaitGroup
		replies.Go(func() { _, _ = io.Copy(io.Discard, conn) })
		for i, piece := range bytes.Split(stream, []byte("|")) {
			_, _, _ = conn.WriteMsgUnix(piece, unix.UnixRights([]int{ram}[i%2:]...), nil) // the server may have hung up
		}
		if err := hangUp(); err != nil && !errors.Is(err, ErrProtocol) {
			t.Error(err)
		}
		replies.Wait()
		if after := len(check(os.ReadDir("/proc/self/fd"))); after > before {
			t.Errorf("%d descriptors leaked", after-before)
		}
	})
}

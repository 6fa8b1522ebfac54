//go:build linux

package emu

import (
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

func BenchmarkBringUp(b *testing.B) {
	for b.Loop() {
		d := open(b, Config{})
		d.check(d.card.Reset())
	}
}

func BenchmarkCommandLatency(b *testing.B) {
	d := enable(b, Config{CommandLatency: 500 * time.Microsecond})
	for b.Loop() {
		d.do(prm.CmdOpNop, nil)
	}
}

func BenchmarkLargeMessage(b *testing.B) {
	const size = 32 << 20
	for name, config := range map[string]Config{"lan": {}, "folder": {Dir: b.TempDir()}} {
		x, y := twoCards(b, config)
		p, q := connect(x.newQP(), y.newQP())
		from, to := p.alloc(size), q.alloc(size)
		for operation, opcode := range map[string]int{"write": prm.OpcodeRDMAWrite, "read": prm.OpcodeRDMARead} {
			b.Run(name+"/"+operation, func(b *testing.B) {
				b.SetBytes(size)
				for b.Loop() {
					p.post(opcode, 0, remote(to, q.key), p.data(from, size))
					p.sendCQ.want(prm.CQEReq)
				}
			})
		}
	}
}

// crowd returns a card with 10,000 idle QPs on its one UAR.
func crowd(b *testing.B) *driver {
	b.Helper()
	d := open(b, Config{})
	q, in := d.qpIn()
	for range 10000 {
		q.number = prm.CreateQPOut.QPN.Uint32(d.do(prm.CmdOpCreateQP, in))
		q.connect(q)
	}
	return d
}

func BenchmarkRoundTrip(b *testing.B) {
	for name, d := range map[string]*driver{"alone": open(b, Config{}), "crowd": crowd(b)} {
		p, _ := d.looped()
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				p.post(prm.OpcodeRDMAWrite, 0, remote(0, 0))
				p.sendCQ.want(prm.CQEReq)
			}
		})
	}
}

func BenchmarkIdle(b *testing.B) {
	crowd(b)
	debug.FreeOSMemory() // or the runtime would do so meanwhile
	time.Sleep(2 * time.Second)
	busy := func() time.Duration {
		var usage syscall.Rusage
		must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := busy()
	for b.Loop() {
		time.Sleep(2 * time.Second)
	}
	b.ReportMetric(100*float64(busy()-before)/float64(b.Elapsed()), "%core")
}

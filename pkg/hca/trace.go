package hca

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"io"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// TraceRecord is one line of [Config.Trace], in JSON. A trace holds memory keys
// and addresses, but none of the application's data.
type TraceRecord struct {
	Time     time.Time `json:"time"` // when the command was posted
	Command  string    `json:"command"`
	Modifier uint16    `json:"op_mod"`
	Micros   int64     `json:"micros"`
	InSize   int       `json:"in_len"`
	OutSize  int       `json:"out_len"` // 0 if there was no reply
	In       string    `json:"in"`      // hexadecimal, without trailing zeros
	Out      string    `json:"out"`
	Error    string    `json:"error,omitempty"`
}

type tracer struct {
	mu sync.Mutex
	to io.Writer
}

func (t *tracer) record(in, out []byte, started time.Time, err error) {
	if t.to == nil {
		return
	}
	r := TraceRecord{
		Time: started, Micros: time.Since(started).Microseconds(),
		Command: prm.CommandName(uint16(prm.CmdIn.Opcode.Get(in))), Modifier: uint16(prm.CmdIn.OpMod.Get(in)),
		InSize: len(in), In: hex.EncodeToString(bytes.TrimRight(in, "\x00")),
		OutSize: len(out), Out: hex.EncodeToString(bytes.TrimRight(out, "\x00")),
	}
	if err != nil {
		r.Error = err.Error()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	_ = json.NewEncoder(t.to).Encode(r) // a full disk must not stop the card; the writer knows of it
}

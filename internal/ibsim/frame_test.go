package ibsim

import (
	"errors"
	"testing"

	"github.com/mlx5/mlx5/pkg/mad"
)

// FuzzFrameTable checks that a table from OpenSM becomes one whole segment, or a failure if it was cut.
func FuzzFrameTable(f *testing.F) {
	for _, length := range []uint64{0, 56, 120, 248, 256, 1 << 63} {
		f.Add(length)
	}
	f.Fuzz(func(t *testing.T, length uint64) {
		var frame Frame
		be.PutUint64(frame[24:], length)
		m := frame.MAD()
		copy(m[:], []byte{1, classAdministration, 2, byte(mad.MethodGetTableResp)})
		m[offRMPP+2] = rmppActive
		frame.frameTable()
		message, err := mad.Parse(&mad.Datagram{MAD: *m})
		if payload := be.Uint32(m[offRMPP+8:]); err != nil || (message.Status != 0) != (length >= 256) || payload < 20 || payload > 220 ||
			length >= offRecords && length < 256 && uint64(payload) != length-36 {
			t.Errorf("status %#x, payload %d: %v", message.Status, payload, err)
		}
	})
}

func TestDialNamesWhatIsMissing(t *testing.T) {
	if c, err := Dial("no simulator has this name", ""); err == nil || errors.Unwrap(err) == nil {
		t.Errorf("got %v, %v", c, err)
	}
}

package eth

import (
	"testing"
	"time"
)

func TestTimeLineFollowsADriftingClock(t *testing.T) {
	const nominal, ticksPerSecond = 4.0, 250_000_000 + 25_000 // 100 parts in a million fast
	at := func(second int64) instant { return instant{uint64(second) * ticksPerSecond, second * 1e9} }
	line := &timeLine{at(0), nominal}
	for second := range int64(5) {
		now := at(second + 1)
		next := line.next(at(second), now, nominal)
		if next.at(now.ticks) != line.at(now.ticks) {
			t.Errorf("time jumps at second %d", second+1)
		}
		line = next
	}
	if off := time.Duration(line.at(at(6).ticks) - 6e9); off.Abs() > 10 {
		t.Errorf("off by %v", off)
	}
	set := instant{at(6).ticks, 3600e9}
	if got := line.next(at(5), set, nominal).at(set.ticks); got != set.nanos {
		t.Errorf("after the host's clock was set, the time is %d", got)
	}
}

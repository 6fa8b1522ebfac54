package rdma

import "time"

const (
	timeWaitLength = 30 * time.Second
	maxTimeWait    = 1 << 14
)

// timeWait remembers requests whose connections have ended, so that a late
// copy of one starts no new connection. When it is full the oldest go first.
type timeWait struct {
	answers map[remoteKey]*message // the REJ, if it ended with one
	queue   []expiry
}

type expiry struct {
	key remoteKey
	at  time.Time
}

func (w *timeWait) add(key remoteKey, rej *message) {
	w.trim(maxTimeWait - 1)
	if w.answers == nil {
		w.answers = map[remoteKey]*message{}
	}
	w.answers[key], w.queue = rej, append(w.queue, expiry{key, time.Now().Add(timeWaitLength)})
}

func (w *timeWait) find(key remoteKey) (rej *message, ok bool) {
	w.trim(maxTimeWait)
	rej, ok = w.answers[key]
	return rej, ok
}

func (w *timeWait) trim(most int) {
	for now := time.Now(); len(w.queue) > most || len(w.queue) > 0 && now.After(w.queue[0].at); w.queue = w.queue[1:] {
		delete(w.answers, w.queue[0].key)
	}
}

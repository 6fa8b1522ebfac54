package qp

// SetFirstPSN replaces the random number of the first packet that the queue pair
// sends, before it connects. With a connection manager the receiver chooses that number.
func (q *RC) SetFirstPSN(psn uint32) { q.firstPSN.Store(psn & (1<<24 - 1)) }

// Abort is Close with a cause, which Err, refused posts and flushed requests then
// report unless the queue pair had failed before.
func (q *RC) Abort(cause error) error {
	q.queue.Fail(cause, false)
	return q.Close()
}

//go:build amd64 || arm64

package uar

//go:noescape
func ring(d *Doorbell)

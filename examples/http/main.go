// Command http runs net/http over RDMA. It serves a folder, or fetches a URL to standard output.
//
//	http -device 3b:00.2,addr=192.0.2.7/24 -serve /usr/share/doc
//	http -device 3b:00.2,addr=192.0.2.8/24 http://192.0.2.7/
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/rdma"
)

func main() {
	device := flag.String("device", "", "the card and its settings")
	folder := flag.String("serve", "", "serve this `folder` to anyone on the network")
	address := flag.String("listen", ":80", "where the server waits")
	flag.Parse()
	log.SetFlags(0)
	if (*folder == "") != (flag.NArg() == 1) {
		log.Print("give either -serve or one URL")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *device, *folder, *address, flag.Arg(0))
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, device, folder, address, url string) (err error) {
	p, err := port.Open(ctx, device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	if folder == "" {
		return fetch(ctx, p, url, os.Stdout)
	}
	listener, err := rdma.ListenStream(ctx, p, address)
	if err != nil {
		return err
	}
	log.Print("listening at ", listener.Addr())
	return serve(ctx, listener, folder)
}

func serve(ctx context.Context, listener net.Listener, folder string) error {
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	server := &http.Server{Handler: http.FileServerFS(root.FS()), ReadHeaderTimeout: time.Minute}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

func fetch(ctx context.Context, p *port.Port, url string, to io.Writer) error {
	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return rdma.DialStream(ctx, p, address)
		},
	}}
	defer client.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %q", url, response.Status)
	}
	_, err = io.Copy(to, response.Body)
	return err
}

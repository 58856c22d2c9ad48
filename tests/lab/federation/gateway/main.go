// An HBONE gateway on Go's standard library alone, set up as Istio's ztunnel is. The tests hold the applications'
// sockets on both sides of it. It reports what it does as lines of JSON.
//
// Usage: gateway ADDRESS OWN_SPIFFE_ID PARTNER_TRUST_DOMAIN PARTNER_BUNDLE_FILE
package main

import (
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"
)

const hbonePort = "15008"

// ztunnel's, but for the PINGs, which it sends every 10 s.
var settings = &http.HTTP2Config{
	MaxConcurrentStreams:          200,
	MaxReadFrameSize:              1 << 20,
	MaxReceiveBufferPerStream:     4 << 20,
	MaxReceiveBufferPerConnection: 16 << 20,
	SendPingTimeout:               50 * time.Millisecond,
	PingTimeout:                   20 * time.Second,
}

func main() {
	address := os.Args[1]
	credentials, root := newCredentials(os.Args[2], os.Args[3], must(os.ReadFile(os.Args[4])))
	tunnels := must(net.Listen("tcp", net.JoinHostPort(address, hbonePort)))
	applications := must(net.Listen("tcp", net.JoinHostPort(address, askingPort)))
	report(map[string]string{"root": root})
	go serveApplications(applications, credentials)
	log.Fatal(serveTunnels(tunnels, credentials))
}

func onlyHTTP2() *http.Protocols {
	var protocols http.Protocols
	protocols.SetHTTP2(true)
	return &protocols
}

// deliver passes on a stream's bytes, and then its end or its reset.
func deliver(application *net.TCPConn, stream io.Reader) {
	if _, err := io.Copy(application, stream); err != nil {
		application.SetLinger(0)
		application.Close()
	} else {
		application.CloseWrite()
	}
}

func report(fields map[string]string) {
	os.Stdout.Write(append(must(json.Marshal(fields)), '\n'))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

package main

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
)

const (
	deniedPort = "4010" // stands for a policy
	goAwayPort = "4020" // its stream is the last of its link
)

func serveTunnels(listener net.Listener, credentials *tls.Config) error {
	server := http.Server{
		Handler:        http.HandlerFunc(serveStream),
		TLSConfig:      credentials.Clone(),
		Protocols:      onlyHTTP2(),
		HTTP2:          settings,
		MaxHeaderBytes: 64 << 10,
	}
	return server.ServeTLS(listener, "", "")
}

func serveStream(response http.ResponseWriter, request *http.Request) {
	report(map[string]string{
		"link":      request.RemoteAddr,
		"peer":      request.TLS.PeerCertificates[0].URIs[0].String(),
		"sni":       request.TLS.ServerName,
		"forwarded": request.Header.Get("forwarded"),
	})
	application, status := dial(request)
	if application == nil {
		response.WriteHeader(status)
		return
	}
	defer application.Close()
	if strings.HasSuffix(request.Host, ":"+goAwayPort) {
		response.Header().Set("Connection", "close") // which Go's HTTP/2 turns into a GOAWAY
	}
	response.(http.Flusher).Flush()
	go deliver(application, request.Body)
	// To return ends both directions, so Go's server cannot pass on its application's half-close.
	if _, err := io.CopyBuffer(flushing{response}, struct{ io.Reader }{application}, make([]byte, 1<<20)); err != nil {
		panic(http.ErrAbortHandler)
	}
}

func dial(request *http.Request) (*net.TCPConn, int) {
	host, port, err := net.SplitHostPort(request.Host)
	if request.Method != http.MethodConnect || err != nil || host != ownHost(request) {
		return nil, http.StatusBadRequest
	}
	if port == deniedPort {
		return nil, http.StatusUnauthorized
	}
	application, err := net.Dial("tcp", request.Host)
	if err != nil {
		return nil, http.StatusServiceUnavailable
	}
	return application.(*net.TCPConn), http.StatusOK
}

func ownHost(request *http.Request) string {
	return request.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).IP.String()
}

type flushing struct{ response http.ResponseWriter }

func (f flushing) Write(data []byte) (int, error) {
	defer f.response.(http.Flusher).Flush()
	return f.response.Write(data)
}

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
)

// An application connects here and sends the line "POD_ADDRESS METHOD AUTHORITY". It gets the three digits of the
// status, and after 200 its connection is the stream.
const askingPort = "15001"

func serveApplications(listener net.Listener, credentials *tls.Config) {
	transport := &http.Transport{
		TLSClientConfig:    credentials.Clone(),
		Protocols:          onlyHTTP2(),
		HTTP2:              settings,
		DisableCompression: true,
	}
	for {
		go openStream(transport, must(listener.Accept()).(*net.TCPConn))
	}
}

func openStream(transport *http.Transport, application *net.TCPConn) {
	defer application.Close()
	var pod, method, authority, link string
	must(fmt.Fscanln(application, &pod, &method, &authority))

	body, sender := io.Pipe()
	request := &http.Request{
		Method: method,
		URL:    &url.URL{Scheme: "https", Host: net.JoinHostPort(pod, hbonePort)},
		Host:   authority,
		Body:   body,
		Header: http.Header{
			"Forwarded":   {fmt.Sprintf("for=%q", application.RemoteAddr())},
			"Baggage":     {"k8s.cluster.name=Kubernetes,k8s.namespace.name=mesh,service.name=gateway"},
			"Traceparent": {"00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00"},
		},
	}
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { link = got.Conn.LocalAddr().String() }}
	response, err := transport.RoundTrip(request.WithContext(httptrace.WithClientTrace(context.Background(), trace)))
	if err != nil {
		log.Print(err)
		return
	}
	report(map[string]string{"link": link, "peer": response.TLS.PeerCertificates[0].URIs[0].String()})
	fmt.Fprint(application, response.StatusCode)
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return
	}

	delivered := make(chan struct{})
	go func() {
		deliver(application, response.Body)
		close(delivered)
	}()
	_, err = io.CopyBuffer(sender, struct{ io.Reader }{application}, make([]byte, 1<<20))
	sender.CloseWithError(err) // with none it is END_STREAM, and else RST_STREAM
	<-delivered
}

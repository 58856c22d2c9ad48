// A SPIFFE bundle endpoint and its client, both from the SPIFFE project's own library.
//
//	serve PROFILE DOMAIN FOLDER           serves FOLDER/bundle.json with FOLDER/tls.crt and tls.key, and prints its port
//	fetch DOMAIN URL ROOTS [SPIFFE_ID]    prints the bundle; with no ID, the profile is https_web
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/federation"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

// A folder's files are read for each connection, so that a test can rotate them.
type folder string

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) GetBundleForTrustDomain(domain spiffeid.TrustDomain) (*spiffebundle.Bundle, error) {
	return spiffebundle.Load(domain, f.path("bundle.json"))
}

func (f folder) GetX509SVID() (*x509svid.SVID, error) {
	return x509svid.Load(f.path("tls.crt"), f.path("tls.key"))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func serve(profile string, domain spiffeid.TrustDomain, files folder) {
	config := tlsconfig.TLSServerConfig(files)
	if profile == "https_web" {
		certificate := must(tls.LoadX509KeyPair(files.path("tls.crt"), files.path("tls.key")))
		config = &tls.Config{Certificates: []tls.Certificate{certificate}}
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	server := http.Server{Handler: must(federation.NewHandler(domain, files)), TLSConfig: config}
	log.Fatal(server.ServeTLS(listener, "", ""))
}

func fetch(domain spiffeid.TrustDomain, url, roots string, identity []string) {
	var option federation.FetchOption
	if len(identity) > 0 {
		option = federation.WithSPIFFEAuth(must(x509bundle.Load(domain, roots)), spiffeid.RequireFromString(identity[0]))
	} else {
		pool := x509.NewCertPool()
		pool.AppendCertsFromPEM(must(os.ReadFile(roots)))
		option = federation.WithWebPKIRoots(pool)
	}
	bundle := must(federation.FetchBundle(context.Background(), domain, url, option))
	fmt.Println(string(must(bundle.Marshal())))
}

func main() {
	if arguments := os.Args[2:]; os.Args[1] == "serve" {
		serve(arguments[0], spiffeid.RequireTrustDomainFromString(arguments[1]), folder(arguments[2]))
	} else {
		fetch(spiffeid.RequireTrustDomainFromString(arguments[0]), arguments[1], arguments[2], arguments[3:])
	}
}

package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net/url"
	"time"
)

// newCredentials makes certificates in istiod's style: an RSA root that names only an organization, and a leaf with no
// subject. It also returns the root, as PEM.
func newCredentials(identity, partner string, partnerBundle []byte) (*tls.Config, string) {
	id := must(url.Parse(identity))
	start, end := time.Now().Add(-2*time.Minute), time.Now().Add(24*time.Hour)
	rootKey := must(rsa.GenerateKey(rand.Reader, 2048))
	root := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{id.Host}},
		NotBefore:             start,
		NotAfter:              end,
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	root = must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, root, root, rootKey.Public(), rootKey))))

	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	leaf := must(x509.CreateCertificate(rand.Reader, &x509.Certificate{
		URIs:                  []*url.URL{id},
		NotBefore:             start,
		NotAfter:              end,
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}, root, key.Public(), rootKey))

	return &tls.Config{
		Certificates:       []tls.Certificate{{Certificate: [][]byte{leaf}, PrivateKey: key}},
		MinVersion:         tls.VersionTLS13,
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true, // Go would look for a host name; VerifyConnection does the rest of its work
		VerifyConnection:   verifier(partner, partnerBundle),
	}, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}))
}

func verifier(trustDomain string, bundle []byte) func(tls.ConnectionState) error {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)
	return func(state tls.ConnectionState) error {
		leaf := state.PeerCertificates[0]
		if len(leaf.URIs) != 1 || leaf.URIs[0].Host != trustDomain {
			return fmt.Errorf("%v is no identity of %s", leaf.URIs, trustDomain)
		}
		_, err := leaf.Verify(x509.VerifyOptions{Roots: roots})
		return err
	}
}

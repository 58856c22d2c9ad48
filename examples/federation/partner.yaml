# The partner makes this with `watchword ca bundle -o yaml --network 198.51.100.0/24`.
# This root is only a sample, and its key was not kept.
apiVersion: watchword.dev/v1alpha1
kind: TrustDomain
metadata: {name: partner.example}
spec:
  networks: [198.51.100.0/24]
  bundle: |
    -----BEGIN CERTIFICATE-----
    MIIBwzCCAWigAwIBAgIUeiXR6QolndrFt1YUHmhyI13TqcgwCgYIKoZIzj0EAwIw
    GjEYMBYGA1UEAwwPcGFydG5lci5leGFtcGxlMCAXDTI2MTIyNTE3NTA0NVoYDzIx
    MjYxMjAxMTc1MDQ1WjAaMRgwFgYDVQQDDA9wYXJ0bmVyLmV4YW1wbGUwWTATBgcq
    hkjOPQIBBggqhkjOPQMBBwNCAARLGhA6DEQ/RXpQjDYQ4FHp8nFOM/ZzztXUnmpg
    r9dkqYrSzLGf7OAp+cNMwEfDXG7HmnKvUVPe+hRcg2exAUs+o4GJMIGGMB0GA1Ud
    DgQWBBQhV9ShEwpTyV4CDMW8P2DJ49Vv0DAfBgNVHSMEGDAWgBQhV9ShEwpTyV4C
    DMW8P2DJ49Vv0DAPBgNVHRMBAf8EBTADAQH/MCMGA1UdEQQcMBqGGHNwaWZmZTov
    L3BhcnRuZXIuZXhhbXBsZTAOBgNVHQ8BAf8EBAMCAgQwCgYIKoZIzj0EAwIDSQAw
    RgIhAJPc8V8uLYL0SIPYsGobe5gaVw8x74sxcvV6wRjcsaMiAiEAsFWnYfs5RFfG
    159iE5mYGtUEvykdzW3WK37LPmr9R5g=
    -----END CERTIFICATE-----

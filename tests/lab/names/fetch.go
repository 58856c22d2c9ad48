// The same client as fetch.c, with Go's own resolver.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"
)

const patience = 5 * time.Second

func fetch(address string) string {
	connection, err := net.DialTimeout("tcp", net.JoinHostPort(address, "8080"), patience)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return "refused"
	} else if err != nil {
		return "failed"
	}
	defer connection.Close()
	connection.SetDeadline(time.Now().Add(patience))
	if _, err := connection.Read(make([]byte, 1)); err != nil {
		return "failed"
	}
	return "ok"
}

func main() {
	for names := bufio.NewScanner(os.Stdin); names.Scan(); {
		addresses, _ := net.LookupHost(names.Text())
		for _, address := range addresses {
			fmt.Printf("%s=%s ", address, fetch(address))
		}
		fmt.Println()
	}
}

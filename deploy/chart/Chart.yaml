apiVersion: v2
name: watchword
description: An identity-aware L4 mesh proxy for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"  # for isCIDR in the CRDs' rules

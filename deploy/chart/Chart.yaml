apiVersion: v2
name: aenv
description: Sandboxes for AI agents, as microVMs made from OCI images
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"

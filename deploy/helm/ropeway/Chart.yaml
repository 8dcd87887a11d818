apiVersion: v2
name: ropeway
description: Routers and workers that serve language models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

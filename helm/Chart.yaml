apiVersion: v2
name: replay-service
description: Serves a coding agent's recorded model turns back to it, byte-exact and on time.
type: application
version: 0.1.0
appVersion: "0.1.0"

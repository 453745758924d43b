"""Every call to Kubernetes, and the pods that the tests run in. It needs the kubernetes extra."""

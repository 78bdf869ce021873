"""The Kubernetes backend: each guest is a pod, and its channel is one exec stream."""

# kubectl apply -k deploy/kubernetes
# docs/kubernetes.md has the steps before and after this one. It needs Kubernetes 1.30 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: weirgate

resources:
  - weirgate.yaml
  - redis.yaml

images:
  - name: weirgate
    newName: weirgate # the image that you built and pushed
    newTag: 0.2.0

configMapGenerator:
  - name: weirgate
    files: [policy.toml]
    options:
      # The name stays, so a changed policy reaches --watch and restarts nothing.
      disableNameSuffixHash: true

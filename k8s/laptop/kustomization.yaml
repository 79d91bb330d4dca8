# The services and the quickstart sweep, on one node without a GPU, as in kind or minikube.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../services
  - ../job
patches:
  # These are JSON patches, because a merge patch would replace the RayJob's entire lists.
  - target: {kind: RayJob}
    path: rayjob.yaml
  - target: {kind: PersistentVolumeClaim, name: slutune-shared}
    patch: |
      - op: replace  # Pods on one node can share this mode, and every storage class supports it.
        path: /spec/accessModes
        value: [ReadWriteOnce]
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 5Gi}

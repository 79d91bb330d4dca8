apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: slutune-standing
  namespace: slutune
spec: {}  # kustomization.yaml replaces this with the RayJob's rayClusterSpec.

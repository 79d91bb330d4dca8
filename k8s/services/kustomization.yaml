# The services that all sweeps share. Create the Secret first: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slutune
resources:
  - namespace.yaml
  - storage.yaml
  - postgres.yaml
  - mlflow.yaml
  - network.yaml
configMapGenerator:
  - {name: postgres, files: [databases.sql]}
  - {name: mlflow, files: [auth.ini]}

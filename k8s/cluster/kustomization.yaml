# A long-running RayCluster for `ray job submit`: the RayJob's cluster, without SLUTUNE_SPEC.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../job
  - raycluster.yaml
patches:
  - target: {kind: RayJob}
    patch: |
      - op: test
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0/name
        value: SLUTUNE_SPEC
      - op: remove
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0
      - op: add  # Excludes the RayJob from the output.
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
replacements:
  - source: {kind: RayJob, fieldPath: spec.rayClusterSpec}
    targets:
      - select: {kind: RayCluster}
        fieldPaths: [spec]

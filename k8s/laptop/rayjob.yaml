- {op: replace, path: /metadata/name, value: quickstart}
- op: replace
  path: /spec/entrypoint
  value: python -m slutune sweep quickstart --out /shared/results
- op: test
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0/name
  value: SLUTUNE_SPEC
- op: remove
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {memory: 4Gi}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 1}
- {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations}
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}

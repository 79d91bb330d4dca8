# Mounted at /shared on every Ray pod, for data, results and downloaded models.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slutune-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}

apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app.kubernetes.io/component: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app.kubernetes.io/component: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/component: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999  # The image's postgres user.
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:18
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: slutune, key: postgres-password}
            - name: OPTUNA_DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slutune, key: optuna-database-password}
            - name: MLFLOW_DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slutune, key: mlflow-database-password}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            # Uses TCP, because during initialization the server listens only on its Unix socket.
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=postgres]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: setup, mountPath: /docker-entrypoint-initdb.d}
      volumes:
        - name: setup
          configMap: {name: postgres}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}

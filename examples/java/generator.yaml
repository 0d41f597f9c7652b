# Settings of openapi-generator, for the client that Check.java uses.
generatorName: java
library: apache-httpclient # The client of `native` cannot leave an optional file out.
invokerPackage: nodewise.client
apiPackage: nodewise.client.api
modelPackage: nodewise.client.model
additionalProperties:
  enumUnknownDefaultCase: true # A later service may know more kinds of finding.
  openApiNullable: false
  useJakartaEe: true
globalProperties:
  apiTests: false
  modelTests: false

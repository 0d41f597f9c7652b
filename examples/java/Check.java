import java.io.File;
import java.math.BigDecimal;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import nodewise.client.ApiClient;
import nodewise.client.ApiException;
import nodewise.client.api.JobsApi;
import nodewise.client.model.Finding;
import nodewise.client.model.JobView;
import nodewise.client.model.NodeReport;
import nodewise.client.model.Report;
import org.apache.hc.client5.http.entity.mime.MultipartEntityBuilder;
import org.apache.hc.core5.http.ContentType;
import org.apache.hc.core5.http.HttpEntity;

/** Checks a model on a nodewise service, through the client that docs/clients.md generates. */
public class Check {
    private static final BigDecimal WAIT_SECONDS = BigDecimal.valueOf(20);

    /** As generated, the client would send a list of files as the text of their names. */
    static class UploadingClient extends ApiClient {
        @Override
        public HttpEntity serialize(Object body, Map<String, Object> form, ContentType type) throws ApiException {
            if (form.isEmpty()) {
                return super.serialize(body, form, type);
            }
            MultipartEntityBuilder parts = MultipartEntityBuilder.create();
            form.forEach((name, value) -> {
                for (Object item : value instanceof List<?> items ? items : List.of(value)) {
                    if (item instanceof File file) {
                        parts.addBinaryBody(name, file);
                    } else {
                        parts.addTextBody(name, item.toString(), ContentType.create("text/plain", "UTF-8"));
                    }
                }
            });
            return parts.build();
        }
    }

    public static void main(String[] arguments) {
        if (arguments.length < 2) {
            System.err.println("Usage: java Check URL MODEL [INPUTS...]");
            System.exit(2);
        }
        ApiClient client = new UploadingClient().setBasePath(arguments[0].replaceAll("/+$", ""));
        client.setBearerToken(System.getenv("NODEWISE_TOKEN"));
        List<File> files = Arrays.stream(arguments).skip(1).map(File::new).toList();
        for (File file : files) {
            if (!file.isFile()) {
                System.err.println(file + " is no file.");
                System.exit(2);
            }
        }
        try {
            System.exit(check(new JobsApi(client), files.get(0), files.subList(1, files.size())));
        } catch (ApiException error) {
            System.err.println(error.getResponseBody() == null ? error.getMessage() : error.getResponseBody());
            System.exit(3);
        }
    }

    /** Gives 0 for a pass, 1 for a failure, and 3 if there is no verdict. */
    static int check(JobsApi jobs, File model, List<File> inputs) throws ApiException {
        // The generated JobsApi names the rest: an original, recorded tensors, options and so on.
        JobView job = jobs.submitJob(model, null, null, inputs, null, null, null, null, null, null, null, null, null, null, null);
        while (job.getState() == JobView.StateEnum.QUEUED || job.getState() == JobView.StateEnum.RUNNING) {
            job = jobs.getJob(job.getId(), WAIT_SECONDS);
        }
        if (job.getState() != JobView.StateEnum.DONE) {
            System.err.println(job.getState() + ": " + job.getError());
            return 3;
        }
        Report report = jobs.getReport(job.getId());
        System.out.println(report.getVerdict() + ": " + report.getSummary());
        for (Finding finding : report.getFindings()) {
            System.out.println(finding.getKind() + " at " + finding.getNodes() + ": " + finding.getMessage());
        }
        for (NodeReport node : report.getNodes()) {
            if (node.getStatus() == NodeReport.StatusEnum.WRONG && node.getLocal() != null) {
                System.out.println(node.getName() + " is off by " + node.getLocal().getMaxAbs());
            }
        }
        return switch (report.getVerdict()) {
            case PASS -> 0;
            case FAIL -> 1;
            default -> 3;
        };
    }
}

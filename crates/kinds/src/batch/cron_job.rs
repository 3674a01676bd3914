use skeg_api::{cron, value};

use crate::{At, Kind, apps::with_template, table};

/// A Job's name adds eleven characters to its CronJob's, and must fit in a label.
const MAX_NAME_LENGTH: usize = 52;

pub(crate) static CRON_JOB: Kind = Kind {
    validate,
    generation: &["spec"],
    columns: "Name, Schedule, Timezone, Suspend:boolean, Active:integer, Last Schedule, Age, Containers*, Images*, Selector*",
    cells: |job, now| {
        let (spec, status) = (&job["spec"], &job["status"]);
        let last = status.get("lastScheduleTime").map_or(table::NONE.into(), |time| table::age(time, now));
        let suspend = if spec["suspend"].is_true() { "True" } else { "False" };
        let cells = value!([
            spec["schedule"],
            table::or(&spec["timeZone"], table::NONE),
            suspend,
            status["active"].items().len(),
            last
        ]);
        with_template(cells, &spec["jobTemplate"]["spec"])
    },
    ..Kind::PLAIN
};

fn validate(at: At) {
    let name = at.field("metadata.name").changed();
    name.invalid_if(
        name.str().len() > MAX_NAME_LENGTH,
        format_args!("must be no more than {MAX_NAME_LENGTH} characters"),
    );
    let spec = at.field("spec");
    spec.field("schedule").required().changed().with(|schedule| match schedule.str().parse::<cron::Schedule>() {
        _ if schedule.str().contains("TZ") => {
            schedule.invalid("cannot use TZ or CRON_TZ in schedule, use timeZone field instead")
        }
        Err(problem) => schedule.invalid(problem),
        Ok(_) => {}
    });
    spec.field("timeZone").changed().with(|zone| {
        cron::time_zone(Some(zone.str())).err().into_iter().for_each(|problem| zone.invalid(problem));
    });
    spec.field("concurrencyPolicy").one_of(&["Allow", "Forbid", "Replace"]);
    spec.counts(&["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"]);
    let job = spec.field("jobTemplate.spec").with(super::job::spec);
    job.field("selector").invalid_if(true, "`selector` will be auto-generated");
    job.field("manualSelector").optional().one_of(&["nil", "false"]);
}
